foreach(folder support runtime transports actors tensors strategies training testing)
  add_subdirectory(${folder})
endforeach()
