#!/usr/bin/env bash
# Builds the manual as a site in build/site, with search and the API from the headers and docstrings.
# A link that leads nowhere is an error. To read it:
#
#   scripts/site.sh && python3 -m http.server --bind 127.0.0.1 --directory build/site
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/setup.sh
mpx_require site
mpx_require_python site

# The pages keep their places, so that their links work here as they do in the repository.
source=build/site-source
rm -rf $source
mkdir -p $source/pages $source/include
cp -r README.md CONTRIBUTING.md docs $source/pages
cp -r include/mpx ./*/include/mpx $source/include
# Doxygen needs a name for each enum. That of C's is the typedef before it.
perl -0pi -e 's/typedef \w+ (\w+);\nenum \{/enum $1 {/g; s/enum \{ (\w+)/enum \L$1\E { $1/g' $source/include/mpx/*.h
# A comment that stands alone describes its file, and a list needs an empty line before it.
perl -0pi -e 's{^// NOLINT.*\n}{}mg; s{^(//(?: .*)?\n)+}{"/// \@file\n" . $& =~ s[^//][///]mgr . "\n"}mge;
  s{:\n/// - }{:\n///\n/// - }g' $source/include/mpx/*
NO_MKDOCS_2_WARNING=1 build/venv/bin/mkdocs build --strict
# MkDoxy misplaces the spaces around code in a brief.
perl -pi -e 's{</em><code>}{</em> <code>}g; s{ <em>([.,;:])}{<em>$1}g' build/site/api/*.html
