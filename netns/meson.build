netns_deps = [
  base_dep,
  dependency('libnl-route-3.0', include_type: 'system'),
  dependency('libnftnl'),
  dependency('libmnl'),
]
netns_lib = static_library('netns', files(
  'address.c',
  'egress.c',
  'enter.c',
  'host.c',
  'link.c',
  'name.c',
  'network.c',
  'options.c',
  'proxy.c',
  'redirect.c',
  'segment.c',
  'trust.c',
), dependencies: netns_deps)
netns_dep = declare_dependency(link_with: netns_lib, dependencies: netns_deps)

test_deps += netns_dep
