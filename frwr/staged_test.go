package frwr

import (
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestStagedRegionsKeepTheirOrderInBoundedRoom(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var staged stagedRegions
		var want, all []*Region
		t.Repeat(map[string]func(*rapid.T){
			"push": func(t *rapid.T) {
				for range rapid.IntRange(1, 5).Draw(t, "count") {
					r := new(Region)
					staged.push(r)
					want, all = append(want, r), append(all, r)
				}
			},
			"remove": func(t *rapid.T) {
				if len(all) == 0 {
					t.Skip()
				}
				r := all[rapid.IntRange(0, len(all)-1).Draw(t, "region")]
				staged.remove(r)
				want = slices.DeleteFunc(want, func(other *Region) bool { return other == r })
			},
			"post": func(t *rapid.T) {
				n := rapid.IntRange(0, len(want)).Draw(t, "built")
				if !slices.Equal(staged.oldest(n), want[:n]) {
					t.Fatalf("the oldest %d are other regions", n)
				}
				published := rapid.IntRange(0, n).Draw(t, "published")
				staged.drop(published)
				want = want[published:]
			},
			"": func(t *rapid.T) {
				if staged.len != len(want) || len(staged.regions) > 2*len(want) {
					t.Fatalf("it counts %d in room for %d, and should hold %d", staged.len, len(staged.regions), len(want))
				}
			},
		})
	})
}
