manager_sources += files('exec.c', 'pump.c')
