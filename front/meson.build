# The commands check a setting with it, and load no library for that.
principal_dep = declare_dependency(
  link_with: static_library('principal', 'principal.c', dependencies: base_dep))

# The manager takes the protocol, and checks the certificate that it hands over.
front_deps = [http_dep, principal_dep, crypto_dep, dependency('libssl'), dependency('cjose')]
front_lib = static_library('front_parts', files(
  'admit.c',
  'caps.c',
  'connection.c',
  'cookie.c',
  'copies.c',
  'cors.c',
  'credential.c',
  'directory.c',
  'fleet.c',
  'forward.c',
  'front.c',
  'hosts.c',
  'hubs.c',
  'jwt.c',
  'origin.c',
  'protocol.c',
  'reply.c',
  'server.c',
  'sign_in.c',
  'tls.c',
  'tunnel.c',
  'upstream.c',
), dependencies: front_deps)
front_dep = declare_dependency(link_with: front_lib, dependencies: front_deps)

executable('front', 'main.c', dependencies: [front_dep, confine_dep], install: true,
  install_dir: libexec_dir)

test_deps += front_dep
unit_tests += 'routing'
fuzzers += ['front', 'jwt', 'upstream']
