manager_sources += files('fernet.c', 'keyring.c', 'resolve.c', 'routes.c', 'secrets.c')

unit_tests += 'fernet'
