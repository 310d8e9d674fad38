hub_lib = static_library('hub_parts', files(
  'calls.c',
  'fronts.c',
  'host.c',
  'hub.c',
  'lists.c',
  'member_session.c',
  'members.c',
  'names.c',
  'query.c',
  'search.c',
  'server.c',
  'views.c',
), dependencies: worker_dep)
hub_dep = declare_dependency(link_with: hub_lib, dependencies: worker_dep)

executable('hub', 'main.c', dependencies: [hub_dep, worker_program_dep], install: true,
  install_dir: libexec_dir)

test_deps += hub_dep
fuzzers += 'hub'
