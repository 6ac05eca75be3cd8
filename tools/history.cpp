#include "commands.hpp"

int main(int argc, char** argv) { return mpx::history_command({argv + 1, argv + argc}); }
