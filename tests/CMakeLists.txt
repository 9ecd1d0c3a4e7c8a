foreach(folder support runtime transports actors tensors strategies training)
  add_subdirectory(${folder})
endforeach()
