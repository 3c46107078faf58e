package copier

import (
	"os/user"
	"strconv"
	"strings"
	"sync"
)

// unknownID leaves an owner or a group as it is.
const unknownID = -1

// userID and groupID take what a server calls an owner: a number, or NAME@DOMAIN.
var (
	userID = idFinder(func(name string) string {
		if found, err := user.Lookup(name); err == nil {
			return found.Uid
		}
		return ""
	})
	groupID = idFinder(func(name string) string {
		if found, err := user.LookupGroup(name); err == nil {
			return found.Gid
		}
		return ""
	})
)

func idFinder(lookup func(name string) string) func(string) int {
	var known sync.Map
	return func(owner string) int {
		if name, _, named := strings.Cut(owner, "@"); named {
			number, seen := known.Load(name)
			if !seen {
				number = lookup(name)
				known.Store(name, number)
			}
			owner, _ = number.(string)
		}
		if id, err := strconv.ParseUint(owner, 10, 32); err == nil {
			return int(id)
		}
		return unknownID
	}
}
