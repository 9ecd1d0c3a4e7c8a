foreach(folder support runtime transports actors tensors strategies training testing fuzz)
  add_subdirectory(${folder})
endforeach()
