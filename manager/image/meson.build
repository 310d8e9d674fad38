manager_sources += files(
  'configure.c',
  'image.c',
  'pull.c',
  'routes.c',
  'task.c',
  'user.c',
)
