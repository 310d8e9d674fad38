manager_sources += files('reports.c')
