# Newer systems have llhttp as a library. Debian 12 ships its source, which is built here.
llhttp_dep = dependency('libllhttp', required: false)
if not llhttp_dep.found()
  llhttp_source = '/usr/share/llhttp'
  if not fs.exists(llhttp_source / 'llhttp.c')
    error('llhttp is missing: install libllhttp-dev or node-llhttp')
  endif
  llhttp_include = include_directories('/usr/share/include/llhttp', is_system: true)
  llhttp_dep = declare_dependency(
    include_directories: llhttp_include,
    link_with: static_library('llhttp',
      llhttp_source / 'api.c', llhttp_source / 'http.c', llhttp_source / 'llhttp.c',
      include_directories: llhttp_include, c_args: '-w'),
  )
endif

manager_deps += [llhttp_dep, dependency('libssl'), dependency('libevent_openssl')]
manager_sources += files(
  'client.c',
  'connection.c',
  'head.c',
  'request.c',
  'response.c',
  'server.c',
  'tls.c',
  'url.c',
  'duplex.c',
)
fuzzers += 'http'
