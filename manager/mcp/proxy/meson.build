manager_sources += files(
  'calls.c',
  'dial.c',
  'forward.c',
  'headers.c',
  'proxy.c',
  'relay.c',
  'rewrite.c',
  'route.c',
  'session.c',
  'sse.c',
)
unit_tests += 'proxy'
fuzzers += 'sse'
