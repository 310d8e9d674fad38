manager_sources += files(
  'arrival.c',
  'ask.c',
  'cells.c',
  'departure.c',
  'directory.c',
  'dispatch.c',
  'fleet.c',
  'gather.c',
  'holdings.c',
  'keys.c',
  'kinds.c',
  'link.c',
  'mirror.c',
  'news.c',
  'orders.c',
  'outflow.c',
  'request.c',
  'tenure.c',
)

fleet_schema = custom_target('fleet_schema', output: 'schema.c', capture: true,
  command: [embed, 'fleet_migrations', '@INPUT@'], input: files('schema-1.sql'))
