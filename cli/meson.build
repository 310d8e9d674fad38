# The launcher is this same program, cloned for every launch, so it links as little as it can.
cli_deps = [settings_dep, get_variable('runtime_dep', []), get_variable('llhttp_dep', [])]

cli_sources = files(
  '../manager/mcp/scan.c',
  'account.c',
  'call.c',
  'cli.c',
  'client.c',
  'client_config.c',
  'commands.c',
  'complete.c',
  'connection.c',
  'daemon.c',
  'draft.c',
  'exec.c',
  'help.c',
  'instances.c',
  'logs.c',
  'manual.c',
  'mcp_client.c',
  'output.c',
  'places.c',
  'private_daemon.c',
  'relay.c',
  'run.c',
  'run_spec.c',
  'secret.c',
  'serve.c',
  'sockets.c',
  'suggest.c',
  'table.c',
  'token.c',
  'tools.c',
  'top.c',
  'workspace.c',
)

if not (fs.exists('../runtime/launcher.c') and is_variable('runtime_dep') and is_variable('llhttp_dep'))
  subdir_done()
endif

cli_dep = declare_dependency(
  link_with: static_library('cli', cli_sources, dependencies: cli_deps),
  dependencies: cli_deps,
)
bulkhead = executable('bulkhead', 'main.c', dependencies: cli_dep, install: true)

if meson.can_run_host_binaries()
  custom_target('bulkhead.1',
    output: 'bulkhead.1',
    command: [bulkhead, 'manual'],
    capture: true,
    env: {'ASAN_OPTIONS': 'detect_leaks=0'},
    install: true,
    install_dir: get_option('mandir') / 'man1',
  )
endif
install_data('completions/bulkhead.bash', rename: 'bulkhead',
  install_dir: get_option('datadir') / 'bash-completion/completions')
install_data('completions/_bulkhead', install_dir: get_option('datadir') / 'zsh/vendor-completions')
