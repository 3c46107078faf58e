// Package lists has what the emulators miss in package slices.
package lists

import "slices"

// Without removes an element's first occurrence from a list, in place.
func Without[T comparable](list []T, element T) []T {
	if i := slices.Index(list, element); i >= 0 {
		return slices.Delete(list, i, i+1)
	}
	return list
}
