  # `./run bench` appends these to environment.yml.
  - fenics-dolfinx >=0.10
  - c-compiler
  - pkg-config
  - pip:
      - gpboost
