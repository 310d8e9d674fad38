manager_sources += files('agentarea.c', 'containers.c', 'health.c', 'intake.c', 'reconcile.c', 'traefik.c')
