#include "commands.hpp"

int main(int argc, char** argv) { return mpx::checkpoint_command({argv + 1, argv + argc}); }
