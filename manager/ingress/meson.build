manager_sources += files('ingress.c')
