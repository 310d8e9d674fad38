manager_sources += files('archive.c', 'audit.c', 'changes.c', 'egress.c', 'journal.c', 'otlp.c',
  'reader.c', 'record.c', 'traces.c')
unit_tests += ['audit', 'journal']
