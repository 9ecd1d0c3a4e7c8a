# The programs of the tests' hosts. They are apart from environment.yml, so that this ssh never
# takes the place of the user's own.
name: stretto-tests
channels:
  - conda-forge
  - nodefaults
dependencies:
  - openssh=10
  # Version 5 gives its ranks no key.
  - openmpi=4.1
  - procps-ng=4
