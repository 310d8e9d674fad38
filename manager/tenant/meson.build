manager_sources += files(
  'binding.c',
  'fernet.c',
  'grants.c',
  'keyring.c',
  'people.c',
  'provider.c',
  'resolve.c',
  'secrets.c',
  'token.c',
  'workspace.c',
)
unit_tests += 'fernet'
