# The commands read the settings too, and need nothing else of the manager.
settings_dep = declare_dependency(
  link_with: static_library('settings', 'core/settings.c', 'core/settings_table.c',
    dependencies: base_dep),
  dependencies: [base_dep, netns_dep, principal_dep],
)

# Each folder adds to these.
manager_sources = files('confine.c', 'modules.c')
manager_deps = [settings_dep, cgroup_dep, runtime_dep, image_dep, crypto_dep, front_dep, jsonrpc_dep]

subdir('core')
subdir('sandbox')
subdir('peers')
subdir('tenant')
subdir('api')
subdir('image')
subdir('instance')
subdir('package')
subdir('audit')
subdir('brokers')
subdir('workers')
subdir('lifecycle')
subdir('agentarea')
subdir('routes')
subdir('fleet')

manager_dep = declare_dependency(
  link_with: static_library('manager', manager_sources, dependencies: manager_deps),
  dependencies: manager_deps,
)
executable('manager', 'main.c', dependencies: manager_dep, install: true, install_dir: libexec_dir)
executable('fleet-init', 'fleet/init.c', fleet_schema, dependencies: manager_dep, install: true,
  install_dir: libexec_dir)

test_deps += manager_dep
