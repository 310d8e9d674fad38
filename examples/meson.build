# Static, so that it runs in any sandbox and any image.
executable('hello-mcp', 'hello-mcp.c', install: true, install_dir: libexec_dir,
  kwargs: static_program)
