# Writes the rule files FILES into the C source OUTPUT, as src/passes/builtin_rules.h declares them.
set(arrays "")
set(rows "")
foreach(path IN LISTS FILES)
  get_filename_component(name "${path}" NAME_WE)
  string(REGEX MATCH "rules/(dialects/)?[^/]*$" shown "${path}")
  file(READ "${path}" hex HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
  string(APPEND arrays "static const unsigned char ${name}_text[] = {${bytes}};\n")
  string(APPEND rows "    {\"${shown}\", ${name}_text, sizeof ${name}_text},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"passes/builtin_rules.h\"\n${arrays}"
                       "const tw_rule_file TW_BUILTIN_RULES[] = {\n${rows}    {0},\n};\n")
