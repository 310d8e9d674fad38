manager_sources += files('openapi.c', 'shapes.c')
