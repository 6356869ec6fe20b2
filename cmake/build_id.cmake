# Run as a script: writes OUTPUT, which defines kBuildId from every file under SOURCE.

file(GLOB_RECURSE files "${SOURCE}/*")
set(hashes "")
foreach(file IN LISTS files)
  file(SHA1 "${file}" hash)
  string(APPEND hashes "${hash}")
endforeach()
string(SHA1 id "${hashes}")
file(WRITE "${OUTPUT}" "#include \"base/build_id.h\"\nconst char* const cupola::kBuildId = \"${id}\";\n")
