manager_sources += files('ingress.c')
manager_sources += files(
  '../mcp/proxy/calls.c',
  '../mcp/proxy/dial.c',
  '../mcp/proxy/forward.c',
  '../mcp/proxy/headers.c',
  '../mcp/proxy/proxy.c',
  '../mcp/proxy/relay.c',
  '../mcp/proxy/rewrite.c',
  '../mcp/proxy/route.c',
  '../mcp/proxy/sse.c',
)
