package rdmatest

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// selecting returns a pattern for -run or -bench that selects the named tests,
// and keeps what the user's pattern says about their subtests.
//
// The testing package compiles every alternative anew for each test, which is
// slow under emulation, so tests of the same shape share one.
func selecting(names []string, user string) string {
	type shape struct {
		top, tail string
		depth     int
	}
	levels := map[shape][][]string{}
	alternatives := splitPattern(user)
	for _, name := range names {
		path := strings.Split(name, "/")
		for _, alternative := range alternatives {
			if !admits(alternative, path) {
				continue
			}
			key := shape{top: path[0], depth: len(path)}
			for _, element := range alternative[min(len(path), len(alternative)):] {
				key.tail += "/" + element
			}
			if levels[key] == nil {
				levels[key] = make([][]string, len(path)-1)
			}
			for i, element := range path[1:] {
				levels[key][i] = append(levels[key][i], element)
			}
		}
	}
	tops := map[string][]string{}
	for key, below := range levels {
		var rest strings.Builder
		for _, level := range below {
			rest.WriteString("/" + anyOf(level))
		}
		rest.WriteString(key.tail)
		tops[rest.String()] = append(tops[rest.String()], key.top)
	}
	patterns := []string{"^$"}
	for i, rest := range slices.Sorted(maps.Keys(tops)) {
		patterns = append(patterns[:i], anyOf(tops[rest])+rest)
	}
	return strings.Join(patterns, "|")
}

func anyOf(names []string) string {
	quoted := slices.Compact(slices.Sorted(slices.Values(names)))
	for i, name := range quoted {
		quoted[i] = regexp.QuoteMeta(name)
	}
	return fmt.Sprintf("^(%s)$", strings.Join(quoted, "|"))
}

func admits(alternative, path []string) bool {
	for i := range min(len(alternative), len(path)) {
		// Test names have an underscore for each space, and so do patterns.
		if ok, _ := regexp.MatchString(strings.ReplaceAll(alternative[i], " ", "_"), path[i]); !ok {
			return false
		}
	}
	return true
}

// splitPattern cuts a pattern as go test does: into alternatives at each |, and
// those into levels at each /, except within brackets or parentheses.
func splitPattern(pattern string) [][]string {
	var (
		alternatives  [][]string
		levels        []string
		start, nested int
		inClass       bool
	)
	for i := 0; i < len(pattern); i++ {
		switch c := pattern[i]; {
		case c == '\\':
			i++
		case c == '[' || c == ']':
			inClass = c == '['
		case inClass:
		case c == '(':
			nested++
		case c == ')':
			nested--
		case nested == 0 && (c == '/' || c == '|'):
			levels, start = append(levels, pattern[start:i]), i+1
			if c == '|' {
				alternatives, levels = append(alternatives, levels), nil
			}
		}
	}
	return append(alternatives, append(levels, pattern[start:]))
}
