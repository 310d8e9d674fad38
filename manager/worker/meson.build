manager_sources += files('worker.c')
manager_deps += dependency('threads')
