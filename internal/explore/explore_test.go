//go:build linux

package explore

import (
	"flag"
	"testing"
)

var (
	first = flag.Uint64("first", 0, "the first seed")
	count = flag.Uint64("seeds", 500, "the number of seeds")
)

func TestSeeds(t *testing.T) {
	t.Log(Seeds(t, *first, *count))
}
