manager_sources += files('archiving.c', 'client.c', 'create.c', 'peer.c', 'process.c', 'request.c', 'sandbox.c')
