base_deps = [root_dep, cjson_dep, libevent_dep, dependency('nettle')]
base_lib = static_library('base', files(
  'authority.c',
  'base64.c',
  'buf.c',
  'channel.c',
  'clock.c',
  'error.c',
  'fd.c',
  'file.c',
  'json.c',
  'log.c',
  'map.c',
  'msg.c',
  'random.c',
  'slug.c',
  'str.c',
  'strv.c',
  'trunk.c',
  'units.c',
), dependencies: base_deps)
base_dep = declare_dependency(link_with: base_lib, dependencies: base_deps)

test_deps += base_dep
unit_tests += 'base'

embed = find_program('embed.sh')
