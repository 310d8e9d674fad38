manager_sources += files(
  'describe.c',
  'faults.c',
  'instance.c',
  'job.c',
  'launch.c',
  'lifecycle.c',
  'log.c',
  'log_route.c',
  'masks.c',
  'order.c',
  'plan.c',
  'readiness.c',
  'record.c',
  'registry.c',
  'resume.c',
  'routes.c',
  'spec.c',
  'spec_fields.c',
  'validation.c',
  'watch.c',
)
unit_tests += 'spec'
fuzzers += 'spec'
