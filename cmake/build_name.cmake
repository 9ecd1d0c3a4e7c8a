# A script, run at build time: writes OUTPUT, which defines stretto_build(). The name holds a digest
# of the sources in ROOT, so that it tells apart two builds of one version, and is the same for
# builds of the same sources on different hosts.

file(GLOB_RECURSE sources RELATIVE ${ROOT} ${ROOT}/stretto/*.[ch]pp ${ROOT}/apps/*.[ch]pp)
set(digests "")
foreach(source ${sources})
  file(SHA256 ${ROOT}/${source} digest)
  string(APPEND digests ${digest})
endforeach()
string(SHA256 digest "${digests}")
string(SUBSTRING ${digest} 0 8 digest)
file(WRITE ${OUTPUT} "namespace stretto::detail::inline launch {
const char* stretto_build() { return \"${VERSION}+${digest}\"; }
}
")
