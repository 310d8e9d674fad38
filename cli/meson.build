# What turns people's files and flags into specs. It needs no daemon, so it is tested by itself.
drafting_dep = declare_dependency(
  link_with: static_library('drafting', files(
    'draft.c',
    'suggest.c',
    'up/client.c',
    'up/docker.c',
    'up/inventory.c',
    'up/jsonc.c',
    'up/own.c',
    'up/paths.c',
    'up/remote.c',
    'up/sections.c',
    'up/server_json.c',
    'up/spellings.c',
    'up/text.c',
    'up/values.c',
  ), dependencies: base_dep),
)
test_deps += drafting_dep
unit_tests += 'up'
fuzzers += 'up'

# The launcher is this same program, cloned for every launch, so it links as little as it can.
cli_deps = [drafting_dep, settings_dep, runtime_dep, llhttp_dep]

cli_sources = files(
  '../http/url.c',
  '../jsonrpc/scan.c',
  'account.c',
  'approve.c',
  'audit.c',
  'audit_summary.c',
  'backup/command.c',
  'call.c',
  'cli.c',
  'client.c',
  'client_config.c',
  'commands.c',
  'complete.c',
  'connection.c',
  'cp.c',
  'daemon.c',
  'destroy.c',
  'diff.c',
  'doctor.c',
  'doctor_doze.c',
  'doctor_node.c',
  'doctor_scale.c',
  'egress.c',
  'exec.c',
  'export.c',
  'fleet.c',
  'fleet_hold.c',
  'help.c',
  'image.c',
  'image_import.c',
  'image_progress.c',
  'instances.c',
  'logs.c',
  'manual.c',
  'mcp_client.c',
  'output.c',
  'places.c',
  'private_daemon.c',
  'relay.c',
  'remote.c',
  'revisions.c',
  'run.c',
  'run_spec.c',
  'scope.c',
  'secret.c',
  'serve.c',
  'sockets.c',
  'storage.c',
  'table.c',
  'token.c',
  'user.c',
  'tools.c',
  'top.c',
  'up/command.c',
  'up/identity.c',
  'up/instances.c',
  'up/owner.c',
  'up/prune.c',
  'up/quotas.c',
  'up/report.c',
  'up/sources.c',
  'up/workspaces.c',
  'workspace.c',
)

cli_dep = declare_dependency(
  link_with: static_library('cli', cli_sources, dependencies: cli_deps),
  dependencies: cli_deps,
)
bulkhead = executable('bulkhead', 'main.c', dependencies: cli_dep, install: true)

executable('dialer', 'dialer.c', dependencies: [base_dep, dependency('libcurl')],
  install: true, install_dir: libexec_dir)

executable('archiver', 'backup/archiver.c', 'backup/pack.c', 'backup/save.c', 'backup/restore.c',
  'backup/image.c', 'backup/task.c', 'backup/workspace.c',
  dependencies: [base_dep, runtime_dep, dependency('libarchive'), dependency('libzstd'), dependency('sqlite3')],
  install: true, install_dir: libexec_dir)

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
install_data('up/bulkhead.schema.json', install_dir: get_option('datadir') / 'bulkhead')
install_data('completions/bulkhead.bash', rename: 'bulkhead',
  install_dir: get_option('datadir') / 'bash-completion/completions')
install_data('completions/_bulkhead', install_dir: get_option('datadir') / 'zsh/vendor-completions')
