manager_sources += files('routes.c', 'token.c')
