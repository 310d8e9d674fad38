manager_sources += files('client.c', 'order.c', 'process.c', 'request.c', 'sandbox.c')
