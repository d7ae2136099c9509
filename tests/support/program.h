#pragma once

#include <sys/wait.h>

#include <cstdio>
#include <filesystem>
#include <string>

namespace shardattn::testing {

struct ProgramRun {
  int status;
  std::string output;  // With standard error.
};

// Runs one of the project's programs to its end.
inline ProgramRun RunProgram(const std::string& name, const std::string& arguments) {
  const std::string path = std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
  FILE* pipe =
      popen(("'" + path + "' " + arguments + " 2>&1").c_str(), "r");  // NOLINT(bugprone-command-processor)
  std::string output;
  for (int next = std::fgetc(pipe); next != EOF; next = std::fgetc(pipe))
    output.push_back(static_cast<char>(next));
  const int status = pclose(pipe);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, output};
}

}  // namespace shardattn::testing
