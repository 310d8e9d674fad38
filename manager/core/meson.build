manager_sources += files(
  'certificate.c',
  'database.c',
  'metrics.c',
  'postgres.c',
  'postgres_dial.c',
  'redis.c',
  'redis_url.c',
  'schema.c',
  'store.c',
  'thread.c',
  'web.c',
)
manager_deps += [
  dependency('hiredis'),
  dependency('libcurl'),
  dependency('libevent_openssl'),
  dependency('libpq'),
  dependency('libssl'),
  dependency('sqlite3', version: '>= 3.37'),
  dependency('threads'),
]
unit_tests += ['settings', 'store']
