package main

import "testing"

// Hunting the bugs takes too long for every change, so without this they would go stale.
func TestEachBugMatchesItsSource(t *testing.T) {
	for _, b := range bugs {
		if _, err := b.plantedSource("../../.."); err != nil {
			t.Errorf("%s: %v", b.name, err)
		}
	}
}
