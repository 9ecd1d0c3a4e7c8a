# Link this instead of CLI11::CLI11, which would compile all of CLI11 into every file.
add_library(stretto_cli11 STATIC cli11.cpp)
target_link_libraries(stretto_cli11 PUBLIC CLI11::CLI11)
target_compile_definitions(stretto_cli11 PUBLIC CLI11_COMPILE)
target_compile_options(stretto_cli11 PRIVATE -O0)

# The doctor, but for its command and its probe.
stretto_library(doctor
  SOURCES doctor/findings.cpp doctor/diagnosis.cpp doctor/errands.cpp doctor/facts.cpp
  LINK stretto_launcher)

stretto_program(stretto
  SOURCES
    config_file.cpp eval.cpp nearest.cpp tokenize.cpp
    become_rank.cpp doctor/doctor.cpp export.cpp host_flags.cpp inspect.cpp launch_flags.cpp
    main.cpp plan.cpp plan_flags.cpp run.cpp train.cpp train_flags.cpp
  LINK stretto_cli11 stretto_doctor stretto_launcher stretto_planner stretto_training_inputs)
target_compile_definitions(stretto PRIVATE STRETTO_VERSION="${PROJECT_VERSION}")
target_link_libraries(stretto PRIVATE tomlplusplus::tomlplusplus)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS tokenize_text.py)
file(READ tokenize_text.py script)
file(CONFIGURE OUTPUT tokenize_text.inc CONTENT "R\"python(@script@)python\"\n" @ONLY)
target_include_directories(stretto PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

stretto_program(stretto-rank TORCH SOURCES rank_main.cpp LINK stretto_doctor stretto_training)

stretto_program(stretto-probe
  SOURCES doctor/probe_host.cpp doctor/probe_links.cpp doctor/probe_main.cpp
  LINK stretto_actors stretto_doctor)
