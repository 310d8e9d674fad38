manager_sources += files('grants.c', 'removal.c', 'routes.c', 'workspace.c')
