manager_sources += files('database.c', 'schema.c', 'store.c')
manager_deps += dependency('sqlite3', version: '>= 3.37')

unit_tests += 'store'
