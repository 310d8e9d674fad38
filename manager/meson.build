# The commands read the settings too, and need nothing else of the manager.
settings_dep = declare_dependency(
  link_with: static_library('settings', 'settings.c', 'settings_table.c', dependencies: base_dep),
  dependencies: [base_dep, get_variable('netns_dep', [])],
)

manager_sources = []
manager_deps = [settings_dep, libevent_dep, crypto_dep, get_variable('cgroup_dep', []),
  get_variable('runtime_dep', []), get_variable('image_dep', [])]

foreach folder : [
  'agentarea', 'api', 'audit', 'backup', 'egress', 'events', 'exec', 'http', 'image', 'ingress',
  'instance', 'mcp', 'metrics', 'openapi', 'package', 'policy', 'postgres', 'sandbox', 'secrets',
  'store', 'token', 'workspace',
]
  if fs.exists(folder / 'meson.build')
    subdir(folder)
  endif
endforeach

manager_dep = declare_dependency(
  link_with: static_library('manager', manager_sources, dependencies: manager_deps),
  dependencies: manager_deps,
)
test_deps += manager_dep
