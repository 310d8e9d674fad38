executable('load', 'load.c', dependencies: [base_dep, llhttp_dep], build_by_default: false)
executable('backend', 'backend.c', build_by_default: false, kwargs: static_program)
