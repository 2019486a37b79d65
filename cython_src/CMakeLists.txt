cmake_minimum_required(VERSION 3.20)
project(cupy_pools LANGUAGES C)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "cupy_pools runs on Linux only, not on ${CMAKE_SYSTEM_NAME}.")
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(Threads REQUIRED)
option(SANITIZE "Build with AddressSanitizer and UBSan" OFF)

# Cython names a module after its folder, so the sources are staged as a package.
set(stage "${CMAKE_CURRENT_BINARY_DIR}/stage")
set(package "${stage}/cupy_pools/_native")
file(GLOB modules CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.pyx)
file(GLOB declarations CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.pxd)
foreach(name IN LISTS modules declarations)
  configure_file("${name}" "${package}/${name}" COPYONLY)
endforeach()
file(TOUCH "${stage}/cupy_pools/__init__.py" "${package}/__init__.py")

foreach(source IN LISTS modules)
  get_filename_component(module "${source}" NAME_WE)
  add_custom_command(
    OUTPUT "${module}.c"
    DEPENDS "${package}/${source}"
    DEPFILE "${module}.c.dep"
    COMMAND Python::Interpreter -m cython -3 --depfile --fast-fail
            -I "${CMAKE_CURRENT_SOURCE_DIR}"
            # The GIL is the engine's lock, and the interpreter must know that.
            -X freethreading_compatible=False
            # Printing a SystemExit from a destructor would end the process on the spot.
            -X unraisable_tracebacks=False
            -X cdivision=True -X auto_pickle=False -X binding=False
            # Without signatures, help() shows no arguments and stubtest checks only names.
            -X embedsignature=True -X embedsignature.format=clinic
            "${package}/${source}" -o "${module}.c"
    VERBATIM)
  python_add_library(${module} MODULE "${module}.c" WITH_SOABI)
  target_link_libraries(${module} PRIVATE Python::NumPy Threads::Threads ${CMAKE_DL_LIBS})
  target_compile_options(${module} PRIVATE -fno-strict-aliasing -fno-plt)
  if(SANITIZE)
    set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_compile_options(${module} PRIVATE ${sanitizers} -O1 -g -fno-omit-frame-pointer)
    target_link_options(${module} PRIVATE ${sanitizers})
  endif()
  install(TARGETS ${module} DESTINATION cupy_pools/_native)
endforeach()
