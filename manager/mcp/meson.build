manager_sources += files(
  'ask.c', 'bridge.c', 'cache.c', 'call.c', 'catalog.c', 'child.c', 'emit.c', 'exchange.c',
  'input.c', 'lane.c', 'mirror.c', 'notice.c', 'pause.c', 'pool.c', 'probe.c', 'records.c',
  'relay.c', 'replay.c', 'route.c', 'rpc.c', 'scan.c', 'serve.c', 'session.c', 'skim.c',
  'tasks.c', 'translate.c', 'wire.c',
)

unit_tests += 'scan'
fuzzers += 'scan'
