# Writes FILES into the C source OUTPUT, as the table SYMBOL of src/base/file.h. Their names are
# their paths below ROOT.
set(arrays "")
set(rows "")
foreach(path IN LISTS FILES)
  file(RELATIVE_PATH shown "${ROOT}" "${path}")
  string(MAKE_C_IDENTIFIER "${shown}" name)
  file(READ "${path}" hex HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
  string(APPEND arrays "static const unsigned char ${name}[] = {${bytes}};\n")
  string(APPEND rows "    {\"${shown}\", ${name}, sizeof ${name}},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"base/file.h\"\n${arrays}"
                       "const tw_embedded_file ${SYMBOL}[] = {\n${rows}    {0},\n};\n")
