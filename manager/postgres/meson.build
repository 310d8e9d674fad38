manager_sources += files('postgres.c')
manager_deps += dependency('libpq')
