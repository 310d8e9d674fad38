# The commands read the settings too, and need nothing else of the manager.
settings_dep = declare_dependency(
  link_with: static_library('settings', 'settings.c', 'settings_table.c', dependencies: base_dep),
  dependencies: [base_dep, get_variable('netns_dep', [])],
)

manager_sources = files('modules.c')
manager_deps = [settings_dep, libevent_dep, crypto_dep, get_variable('cgroup_dep', []),
  get_variable('runtime_dep', []), get_variable('image_dep', [])]

foreach folder : [
  'agentarea', 'api', 'audit', 'backup', 'egress', 'events', 'exec', 'http', 'image', 'ingress',
  'instance', 'mcp', 'mcp/proxy', 'metrics', 'openapi', 'package', 'policy', 'postgres', 'sandbox', 'secrets',
  'store', 'token', 'worker', 'workspace',
]
  if fs.exists(folder / 'meson.build')
    subdir(folder)
  endif
endforeach

manager_lib = static_library('manager', manager_sources, dependencies: manager_deps)
manager_dep = declare_dependency(link_with: manager_lib, dependencies: manager_deps)
test_deps += manager_dep
unit_tests += 'settings'

complete = true
foreach folder : ['api', 'http', 'mcp', 'sandbox', 'secrets', 'store', 'token', 'workspace']
  complete = complete and fs.exists(folder / 'meson.build')
endforeach
if complete
  executable('manager', 'main.c', 'pending.c', link_whole: manager_lib, dependencies: manager_deps,
    install: true, install_dir: libexec_dir)
endif
