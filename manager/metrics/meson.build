manager_sources += files('metrics.c')
