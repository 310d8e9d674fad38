# Static, so that it runs in any sandbox and any image. Sanitizers cannot link statically.
hello_mcp = executable(
  'hello-mcp',
  'hello-mcp.c',
  link_args: ['-static-pie'],
  override_options: ['b_sanitize=none', 'b_pie=false', 'optimization=2'],
  c_args: ['-fPIE'],
  install: true,
  install_dir: get_option('libexecdir') / 'bulkhead',
)
